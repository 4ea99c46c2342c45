"""The server behind `zmqloader serve`, which lends its workers to trainers."""
