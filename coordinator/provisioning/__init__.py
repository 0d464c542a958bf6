"""Device management that is independent of any run: enrolment, certificates, broker addresses and upgrades."""
