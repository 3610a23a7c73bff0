"""OpenAI's Completions API, for raw prompts."""
