"""Call NVIDIA's libdevice from llvmlite, link it and emit PTX."""
