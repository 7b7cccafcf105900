"""The package `mooncake` where Mooncake is not installed."""
