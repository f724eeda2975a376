"""Many hosts. Process 0 runs the program, and the others repeat its device work in its order.

So a recipe, its logs and its threads are the same on one host as on a pod. The one rule is that
whatever touches a sharded array goes through `calls`.
"""
