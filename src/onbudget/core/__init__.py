"""The rules. Nothing here touches a socket or a file."""
