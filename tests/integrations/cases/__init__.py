"""Each module here lists its `CASES`, and `test_conformance.py` runs them all."""
