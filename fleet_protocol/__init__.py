"""The protocol between the coordinator and the agent: topics, messages, signatures and chunked transfers."""
