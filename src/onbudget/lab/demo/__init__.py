"""`onbudget demo`. `orders.py` and `inventory.py` are the example to copy; the rest runs them."""
