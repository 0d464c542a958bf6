"""Runs Covey and Flower sequentially on the same data split, initial weights and cores. Needs Linux and Mosquitto."""
