"""Every package uses these modules, for errors, files, threads, text, settings and the network."""
