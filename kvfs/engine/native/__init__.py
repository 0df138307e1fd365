"""What runs in the child processes, and calls llama.cpp. Any of it may abort."""
