"""The page that `vkcore inspect --html` writes."""
