"""`vkcore serve`: a language model for many users at once, behind OpenAI's API."""
