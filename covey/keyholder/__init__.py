"""Implements the key holder, the party in secure aggregation that is independent of the coordinator.

Devices mask their updates, and the key holder returns only the weighted sum of several devices' masks, so the
coordinator can unmask only a sum of updates. This package needs no optional dependencies.
"""
