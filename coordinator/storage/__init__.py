"""The run store, its recovery after corruption, the device registry and the privacy ledger."""
