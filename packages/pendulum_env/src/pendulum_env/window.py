"""A pygame window that leaves other windows, and the rest of pygame, alone."""

import os

from pendulum_env.rendering import Frames

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame greets on import otherwise

import pygame


class Window:
    """Shows pictures at a steady rate."""

    def __init__(self, title: str, width: int, height: int) -> None:
        pygame.display.init()  # pygame.init() would start audio too
        self._window = pygame.Window(title, (width, height))
        self._clock = pygame.time.Clock()

    def show(self, picture: Frames, fps: float) -> None:
        """Show an RGB picture, [H, W, 3], once its turn has come."""
        for event in pygame.event.get(pygame.WINDOWCLOSE):
            event.window.hide()
        surface = pygame.surfarray.make_surface(picture.swapaxes(0, 1))
        self._window.get_surface().blit(surface, (0, 0))
        self._clock.tick(fps)
        self._window.flip()

    def close(self) -> None:
        """Remove this window. pygame.quit() would take every other one with it."""
        self._window.destroy()
