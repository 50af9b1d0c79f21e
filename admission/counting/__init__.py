"""From prompts to token counts, through vLLM or in-process."""
