"""An OpenEnv environment, and the class that trains on it through its client. It needs `pip install openenv`.

Serve it with `python examples/openenv_game.py`, and train with `--data.environment examples/openenv_game.py:Guessing`.
"""

import random

import uvicorn
from openenv import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

PORT = 8001


class Guessing:
    """The trainer's side. It is all that you write for a server that somebody else has made."""

    def __init__(self, port=PORT):
        self.client = GenericEnvClient(base_url=f"http://127.0.0.1:{port}")

    def reset(self, seed=None, **row):
        self.result = self.client.reset(seed=seed)
        return self.result.observation["hint"]

    def guess(self, number: int) -> str:
        """Tries a number.

        Args:
            number: Your guess.
        """
        if self.result.done:
            raise ValueError("The game is over.")
        self.result = self.client.step({"number": number})
        return self.result.observation["hint"]

    def get_reward(self):
        return self.result.reward or 0.0


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Game(Environment):
    """The server's side."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.secret, self.guesses = random.Random(seed).randint(1, 8), 0
        return Hint(hint="Guess my number from 1 to 8, in four tries.")

    def step(self, action, **_):
        self.guesses += 1
        is_right = action.number == self.secret
        hint = "Right." if is_right else "Higher." if action.number < self.secret else "Lower."
        return Hint(hint=hint, reward=float(is_right), done=is_right or self.guesses == 4)

    @property
    def state(self):
        return State(step_count=self.guesses)


def server(port=PORT):
    app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=1024)
    return uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_level="warning"))


if __name__ == "__main__":
    server().run()
