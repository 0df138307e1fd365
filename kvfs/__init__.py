"""A llama.cpp prompt cache that you mount as files."""
