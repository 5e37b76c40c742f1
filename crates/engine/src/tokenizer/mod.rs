//! Text to tokens and back, from the vocabulary in a GGUF file.

mod bpe;
mod ends;
mod guard;
mod merge;
mod pretokenize;
mod scanners;
mod sentencepiece;
mod specials;
mod unicode;
mod vocabulary;
mod wordpiece;

use alloc::{string::String, vec::Vec};

pub use guard::TextGuard;
pub use pretokenize::PreTokenizer;
pub use specials::TRIM_KEYS;
pub use vocabulary::TokenKind;

use self::{
    bpe::Bpe,
    merge::{Merger, Rules},
    sentencepiece::{Order, SentencePiece},
    specials::{Segment, Specials},
    vocabulary::Vocabulary,
    wordpiece::WordPiece,
};
use crate::{
    Result, Token, bail,
    gguf::{Array, Metadata, Value},
};

enum Algorithm {
    Bpe(Bpe),
    SentencePiece(SentencePiece),
    WordPiece(WordPiece),
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    algorithm: Algorithm,
    /// The bytes that each token stands for.
    pieces: Array,
    specials: Specials,
    end_tokens: Vec<Token>,
    /// Tokens that the file says are never to be sampled.
    pub suppressed_tokens: Vec<Token>,
    /// No token stands for more of a text than this, unless the tokenizer drops some of the text.
    pub longest_token_bytes: usize,
    pub bos: Option<Token>,
    pub eos: Option<Token>,
    /// Whether the model expects `bos` before a prompt.
    pub adds_bos: bool,
    /// Whether it expects `eos` after a document.
    adds_eos: bool,
}

impl Tokenizer {
    pub fn new(metadata: &Metadata) -> Result<Self> {
        let Some(model) = metadata.string("tokenizer.ggml.model")? else {
            bail!(UnsupportedModel, "the file has no vocabulary, so it is not a language model");
        };
        let mut vocabulary = Vocabulary::new(metadata)?;
        let id = |name| vocabulary.named(metadata, name);
        let (mut bos, mut eos, unknown) = (id("bos")?, id("eos")?, id("unknown")?);
        let says_bos = metadata.bool("tokenizer.ggml.add_bos_token")?;
        let mut adds_eos = metadata.bool("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
        let (algorithm, adds_bos) = match model {
            "gpt2" => {
                let bpe = Bpe::new(metadata, &vocabulary)?;
                let adds_bos = says_bos.unwrap_or(bpe.pre_tokenizer.adds_bos);
                (Algorithm::Bpe(bpe), adds_bos)
            }
            "llama" => {
                let usual = |token: Token| Some(token).filter(|&token| (token as usize) < vocabulary.len());
                // A file that writes "none" has no such token, whatever is usual.
                let is_unsaid = |key: &str| !metadata.0.contains_key(key);
                bos = bos.or(usual(1).filter(|_| is_unsaid("tokenizer.ggml.bos_token_id")));
                eos = eos.or(usual(2).filter(|_| is_unsaid("tokenizer.ggml.eos_token_id")));
                let order = Order::by_scores(metadata, &vocabulary)?;
                let pieces = SentencePiece::new(metadata, &vocabulary, order, unknown.or(usual(0)))?;
                (Algorithm::SentencePiece(pieces), says_bos.unwrap_or(true))
            }
            "gemma4" => {
                let order = Order::Listed(Rules::new(metadata, &vocabulary)?);
                // The model needs BOS though some files deny it, so llama.cpp does not ask them either.
                (Algorithm::SentencePiece(SentencePiece::new(metadata, &vocabulary, order, unknown)?), true)
            }
            "bert" => {
                bos = id("cls")?.or(bos).or(vocabulary.find(b"[CLS]"));
                // The key is spelled so in every file.
                eos = id("seperator")?.or(eos).or(vocabulary.find(b"[SEP]"));
                adds_eos = true;
                let unknown = unknown.or(vocabulary.find(b"[UNK]"));
                (Algorithm::WordPiece(WordPiece::new(metadata, &vocabulary, unknown)?), true)
            }
            _ => bail!(UnsupportedModel, "the \"{model}\" tokenizer is not supported"),
        };
        let named_ends = [eos, id("eot")?, id("eom")?, id("fim_pad")?, id("fim_rep")?, id("fim_sep")?];
        let end_tokens = ends::claim(&named_ends, &mut vocabulary);
        let pieces =
            Array::of_strings(vocabulary.entries().map(|(_, text, kind)| match (&algorithm, kind) {
                (_, TokenKind::Control | TokenKind::UserDefined | TokenKind::Unknown) => text.to_vec(),
                (_, TokenKind::Unused) => Vec::new(),
                (Algorithm::Bpe(_), TokenKind::Normal | TokenKind::Byte) => bpe::decode(text),
                (_, TokenKind::Normal | TokenKind::Byte) => sentencepiece::decode(text, kind),
            }));
        Ok(Self {
            specials: Specials::new(metadata, &vocabulary)?,
            suppressed_tokens: suppressed_tokens(metadata, vocabulary.len()),
            longest_token_bytes: pieces.items().map(<[u8]>::len).max().unwrap_or(0),
            vocabulary,
            algorithm,
            pieces,
            end_tokens,
            bos,
            eos,
            adds_bos,
            adds_eos,
        })
    }

    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary is refused")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    pub fn end_tokens(&self) -> &[Token] {
        &self.end_tokens
    }

    pub fn is_control(&self, token: Token) -> bool {
        self.vocabulary.kinds[token as usize].is_control()
    }

    pub fn adds_space_prefix(&self) -> bool {
        match &self.algorithm {
            Algorithm::Bpe(_) => false,
            Algorithm::SentencePiece(pieces) => pieces.adds_space_prefix,
            Algorithm::WordPiece(_) => true,
        }
    }

    /// The bytes of a token, which may be part of a character.
    pub fn piece(&self, token: Token) -> &[u8] {
        self.pieces.item(token as usize)
    }

    /// Refuses ids from outside that are not in the vocabulary.
    pub fn check(&self, tokens: impl IntoIterator<Item = Token>) -> Result<()> {
        match tokens.into_iter().find(|&token| token as usize >= self.len()) {
            Some(token) => {
                bail!(InvalidArgument, "token {token} is outside the vocabulary of {}", self.len())
            }
            None => Ok(()),
        }
    }

    /// Adds no BOS. Control tokens are read from their text only if `special` is set.
    pub fn encode(&self, text: &str, special: bool) -> Vec<Token> {
        if special {
            return self.encode_guarded(text, None);
        }
        let mut tokens = Vec::new();
        self.encode_plain(text, None, &mut Merger::default(), &mut tokens);
        tokens
    }

    /// The tokens that an embedding model is given: the text between the ends that the model expects.
    pub fn encode_document(&self, text: &str) -> Vec<Token> {
        let mut tokens = Vec::from_iter(self.bos.filter(|_| self.adds_bos));
        self.encode_plain(text, None, &mut Merger::default(), &mut tokens);
        tokens.extend(self.eos.filter(|_| self.adds_eos));
        tokens
    }

    /// A guard for a `prompt`. It also reserves the user-defined tags in `markup`, which is the source of the template
    /// and the marks that a reply is read by: published files label `<tool_call>` and `<think>` so.
    pub fn guard<'a>(&self, prompt: &str, markup: impl Iterator<Item = &'a str>) -> Result<TextGuard> {
        let mut reserved = self.end_tokens.clone();
        for text in markup {
            self.specials.split(text, None, &|token| self.vocabulary.is_tag(token), &mut |segment| {
                if let Segment::Special(token) = segment {
                    reserved.push(token);
                }
            });
        }
        TextGuard::new(prompt, reserved)
    }

    /// Whether a token may come only from outside the text that `guard` protects.
    fn is_reserved(&self, token: Token, guard: Option<&TextGuard>) -> bool {
        // A template may put one of these together, as in `'<|' + role + '|>'`, so its source need not show it.
        let has_bars = || {
            let piece = self.piece(token);
            self.vocabulary.is_tag(token)
                && (piece.starts_with(b"<|") || piece.ends_with(b"|>") || piece.starts_with("<｜".as_bytes()))
        };
        self.is_control(token) || guard.is_some_and(|guard| guard.reserved.contains(&token) || has_bars())
    }

    /// Encodes with control tokens, except for those in text that `guard` protected.
    pub fn encode_guarded(&self, text: &str, guard: Option<&TextGuard>) -> Vec<Token> {
        let (mut tokens, mut merger) = (Vec::new(), Merger::default());
        let mark = guard.map(TextGuard::mark);
        let is_reserved = |token| self.is_reserved(token, guard);
        self.specials.split(text, mark, &is_reserved, &mut |segment| match (segment, mark) {
            (Segment::Special(token), _) => tokens.push(token),
            (Segment::Text(text), Some(mark)) => {
                self.encode_plain(&text.replace(mark, ""), guard, &mut merger, &mut tokens)
            }
            (Segment::Text(text), None) => self.encode_plain(text, guard, &mut merger, &mut tokens),
        });
        tokens
    }

    #[inline(never)]
    fn encode_plain(
        &self,
        text: &str,
        guard: Option<&TextGuard>,
        merger: &mut Merger,
        tokens: &mut Vec<Token>,
    ) {
        let can_be_typed = |token| !self.is_reserved(token, guard);
        self.specials.split(text, None, &can_be_typed, &mut |segment| match (segment, &self.algorithm) {
            (Segment::Special(token), _) => tokens.push(token),
            (Segment::Text(text), Algorithm::Bpe(bpe)) => bpe.encode(text, &self.vocabulary, merger, tokens),
            (Segment::Text(text), Algorithm::SentencePiece(pieces)) => {
                pieces.encode(text, &self.vocabulary, merger, tokens)
            }
            (Segment::Text(text), Algorithm::WordPiece(words)) => {
                words.encode(text, &self.vocabulary, tokens)
            }
        });
    }

    /// The inverse of [`encode`](Self::encode), but for what that drops or folds. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[Token]) -> Result<String> {
        self.check(tokens.iter().copied())?;
        let mut bytes = Vec::new();
        let mut starts_text = true;
        for &token in tokens {
            let piece = self.piece(token);
            let kind = self.vocabulary.kinds[token as usize];
            let is_special = kind.is_control() || kind == TokenKind::UserDefined;
            let has_prefix = starts_text && !is_special && self.adds_space_prefix();
            bytes.extend_from_slice(piece.strip_prefix(b" ").filter(|_| has_prefix).unwrap_or(piece));
            starts_text = is_special;
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// As in llama.cpp, an id that is outside the vocabulary is passed over: it could not be sampled anyway.
fn suppressed_tokens(metadata: &Metadata, vocabulary: usize) -> Vec<Token> {
    let Some(Value::Array(listed)) = metadata.0.get("tokenizer.ggml.suppress_tokens") else {
        return Vec::new();
    };
    let in_vocabulary = |value| match value {
        Value::Int(id, _) if (0..vocabulary as i128).contains(&id) => Some(id as Token),
        _ => None,
    };
    listed.values().filter_map(in_vocabulary).collect()
}
