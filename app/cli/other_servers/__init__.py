"""Lets a command line of `vllm serve`, `llama-server` or LightLLM start hotslot."""
