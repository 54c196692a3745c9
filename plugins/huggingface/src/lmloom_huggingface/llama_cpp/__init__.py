"""Writes a model as one GGUF file, which llama.cpp runs."""
