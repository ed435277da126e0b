"""Reading a `.pt2` archive without letting it run code.

torch's loader unpickles an archive's entries, loads its shared libraries and imports the modules
that it names. Its deserializer passes sizes to `sympify`, and pastes names and guards into Python
source, some of it only in `ExportedProgram.module()`. So `container` and `tensors` take the
loader's place, and the deserializer gets a program in which `program` has screened every string.
"""
