"""A copy of an agent in object storage, from which another machine can go on."""
