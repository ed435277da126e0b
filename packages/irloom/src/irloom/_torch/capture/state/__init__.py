"""The Python state that a call of a module reads: recording it, and checking it on later calls.

While a call is traced, `recorder` builds `patterns` of all that it reads. It learns of reads in two
ways. The module is traced as a `replica`, whose attributes report their use. Globals, closures and
classes cannot be swapped for copies, so `watcher` follows the bytecode that uses them. Afterwards
a `guard` matches the patterns against the live objects. A saved guard is `portable`, and knows
functions and classes by their `fingerprints`.
"""
