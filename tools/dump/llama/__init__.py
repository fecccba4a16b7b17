"""Any build of llama.cpp, run in a child process through a shim that is compiled against its own headers."""
