"""Run Stayer from a checkout; the same as the installed `stayer` command."""

from agent.cli import main

if __name__ == "__main__":
    main()
