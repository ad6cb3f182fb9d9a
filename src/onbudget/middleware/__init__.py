"""The ASGI middleware. Each subfolder but `storage` is one of its layers."""
