"""What is done to an agent from outside its run: steer, redo, fork and delete."""
