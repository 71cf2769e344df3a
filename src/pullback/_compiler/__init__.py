"""From a program to a plan: simplify, lower to loop nests, fuse, cut into blocks, place in memory."""
