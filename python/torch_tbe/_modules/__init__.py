"""The modules that users hold. They read arguments and call a ``TableSet``."""
