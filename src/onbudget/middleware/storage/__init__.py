"""What the key stores and the bucket stores share: the app's name, its folder and Redis."""
