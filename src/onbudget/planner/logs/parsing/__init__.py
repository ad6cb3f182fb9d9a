"""What all formats share: files, CSV and JSON records, and the fields of a request."""
