"""What every package uses: errors, files, threads, text, settings and the network."""
