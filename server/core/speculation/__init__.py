"""Draft tokens, which a step checks in its spare rows. They save steps and never change an answer."""
