"""The model, as the daemon sees it. llama.cpp itself runs in child processes: see native/."""
