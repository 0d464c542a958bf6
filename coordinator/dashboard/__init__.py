"""Present a run as a web page, as Prometheus metrics and as CSV tables."""
