"""The I/O of `CoordinatorCore`: launcher, event loop, transport, ingress filtering and control commands."""
