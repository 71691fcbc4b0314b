"""Preprocess and augment images, and turn texts, words and chats into tokens."""
