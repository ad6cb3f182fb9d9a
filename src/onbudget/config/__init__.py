"""Settings: their types, the TOML file, the environment, and `onbudget check`."""
