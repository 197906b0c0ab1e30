"""What one client may ask of the server. The README states each of these."""

BODY_BYTES = 4 * 2**20
CHOICES = 128  # of one request: `n` times the number of prompts
INPUTS = 2048  # of one request for embeddings
STOP_STRINGS = 16
STOP_LENGTH = 256
TOOLS = 128
GRAMMAR_BYTES = 2**18  # all the schemas that one request enforces
QUEUE = 256  # the default number of choices that may wait
STALL_SECONDS = 60  # to send a body, or to go on reading a reply
DRAIN_SECONDS = 120
REPLICA_SECONDS = 20  # for a request to reach a replica, as when all are being replaced
