"""From a program to a plan: simplify, lower to nests, fuse, cut into blocks, place in memory."""
