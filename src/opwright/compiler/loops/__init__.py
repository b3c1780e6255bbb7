"""The loop IR, and the passes that lower a kernel to it for any target."""
