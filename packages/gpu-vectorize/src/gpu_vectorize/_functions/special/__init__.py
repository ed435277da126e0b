"""The functions of `scipy.special`, by family. Each is a composite, so both targets have it."""
