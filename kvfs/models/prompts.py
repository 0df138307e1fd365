"""Turns sources, asks and requests into the runner's requests. Slow, so call it from a thread."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kvfs.chat.escaping import restore
from kvfs.chat.format import Format
from kvfs.chat.messages import Conversation
from kvfs.chat.reply import Reply
from kvfs.engine.profile import Profile
from kvfs.errors import BadInput, TooLong
from kvfs.inputs import read_text
from kvfs.models.clocks import Clock
from kvfs.models.rendering import Renderer
from kvfs.models.replying import Offer, ToolUse, Wish, guide_for, offer_for, reply_for
from kvfs.models.sources import Files, asked, conversation_in
from kvfs.names import PROMPT
from kvfs.options import Options
from kvfs.runner.checkpoints import MARGIN
from kvfs.runner.generation import Generation
from kvfs.runner.job import Request
from kvfs.store.keys import Chain
from kvfs.tokens import Tokens


class Reading(NamedTuple):
    """A source as the model reads it."""

    chain: Chain
    margin: int = MARGIN
    marks: Sequence[int] = ()
    opening: int = 0
    clock: Clock | None = None


class _Prompt(NamedTuple):
    """A text to be answered, and what is wanted of the reply."""

    text: str
    form: Format
    wish: Wish
    offer: Offer | None = None
    is_chat: bool = True
    clock: Clock | None = None


class Prompts:
    def __init__(self, profile: Profile, renderer: Renderer) -> None:
        self.templates = renderer.templates
        self._profile, self._renderer = profile, renderer
        self._vocabulary, self._context_size = profile.vocabulary, profile.context_size

    def source(self, files: Files) -> Reading:
        renderer = self._renderer
        if PROMPT in files:
            return self.exactly(renderer.tokenize(read_text(files[PROMPT], PROMPT)))
        conversation = conversation_in(files)
        clock = renderer.clock(conversation)
        tokens, settled = renderer.stem(conversation, clock)
        marks, opening = renderer.landmarks(conversation, clock, tokens)
        return Reading(self.exactly(tokens).chain, 0 if settled else MARGIN, marks, opening, clock)

    def exactly(self, tokens: Tokens) -> Reading:
        self._check_room(tokens, 0)
        return Reading(Chain(self._profile.fingerprint, tokens))

    def ask(self, files: Files, ask: bytes, options: Options, *, kept: bool) -> Request:
        """`kept` says that the turn will join its source."""
        question = read_text(ask, "the say" if kept else "the ask")
        wish = Wish(ToolUse.chosen(options.tool_choice))
        if PROMPT in files:
            if wish.use.required:
                raise BadInput("tool_choice asks for a call, but there are no tools")
            # Tokenized whole, since the ask can change the prompt's last tokens.
            text = read_text(files[PROMPT], PROMPT) + question
            form = self.templates[0].format if self.templates else Format()
            return self._answering(_Prompt(text, form, wish, is_chat=False), options)
        conversation = conversation_in(files)
        conversation.messages += asked(conversation, question, kept=kept)
        kwargs = (conversation.chat_template_kwargs or {}) | options.chat_template_kwargs
        conversation.chat_template_kwargs = kwargs
        wish = wish._replace(calls_apart=kept or options.format == "json")
        offers = wish.calls_apart or bool(options.tool_choice)
        return self._answering(self._prompt(conversation, wish, offers=offers), options)

    def chat(self, conversation: Conversation, options: Options, wish: Wish) -> Request:
        prompt = self._prompt(conversation, wish)
        request = self._answering(prompt, options)
        marks, opening = self._renderer.landmarks(conversation, prompt.clock, request.chain.tokens)
        return replace(request, marks=marks, opening=opening)

    def count(self, conversation: Conversation, wish: Wish) -> int:
        """A chat's tokens, whether or not they fit."""
        return len(self._vocabulary.tokenize(self._prompt(conversation, wish).text, restore))

    def completion(self, prompt: str | Tokens, options: Options) -> Request:
        if isinstance(prompt, str):
            prompt = self._renderer.tokenize(prompt)
        elif len(prompt) and prompt.max() >= self._vocabulary.size:
            raise BadInput(f"prompt: the model has no token {prompt.max()}")
        reply = Reply(stops=() if options.choices else options.stop)
        generation = Generation(self._vocabulary, options, reply, self._limit(prompt, options))
        needed = len(prompt) + max(map(len, generation.sampling.choices), default=0)
        if needed > self._context_size:
            raise TooLong(needed, self._context_size)
        return self._request(prompt, generation)

    def _prompt(self, conversation: Conversation, wish: Wish, *, offers: bool = True) -> _Prompt:
        template = self._renderer.template(conversation)
        offer = offer_for(template, conversation, wish.use) if offers else None
        clock = self._renderer.clock(conversation)
        text, wish = self._renderer.prompt(conversation, clock, wish)
        return _Prompt(text, template.format, wish, offer, clock=clock)

    def _answering(self, prompt: _Prompt, options: Options) -> Request:
        text, form, wish, offer, is_chat, _ = prompt
        if options.choices:
            return self._choosing(prompt, options)
        if options.grammar is not None:
            text = form.frame.closed(text)  # it leaves no room for reasoning
        tokens = self._renderer.tokenize(text, escaped=is_chat)
        limit, guide = self._limit(tokens, options), None
        if is_chat or form.frame.is_open(text):  # or else a plain prompt may be at any point
            guide = guide_for(form, text, options, offer, wish, limit, self._vocabulary)
        reply = reply_for(form, text, options, offer if wish.calls_apart else None)
        return self._request(tokens, Generation(self._vocabulary, options, reply, limit, guide))

    def _choosing(self, prompt: _Prompt, options: Options) -> Request:
        """A label is scored where the answer itself begins."""
        text, form, wish, _, is_chat, _ = prompt
        if wish.use.required:
            raise BadInput("give choices or a tool_choice that asks for a call, not both")
        header = "".join(form.frame.says[:1]) if is_chat and not wish.goes_on else ""
        tokens = self._renderer.tokenize(form.frame.closed(text) + header, escaped=is_chat)
        return self.completion(tokens, options)

    def _request(self, tokens: Tokens, generation: Generation) -> Request:
        return Request(Chain(self._profile.fingerprint, tokens), generation=generation)

    def _limit(self, tokens: Tokens, options: Options) -> int:
        """How many tokens an answer to these may have."""
        if not len(tokens):
            raise BadInput("the prompt is empty")
        self._check_room(tokens, 1)
        return min(options.max_tokens, self._context_size - len(tokens))

    def _check_room(self, tokens: Tokens, spare: int) -> None:
        if len(tokens) > (most := self._context_size - spare):
            raise TooLong(len(tokens), most)
