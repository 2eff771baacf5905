//! From `provider:model` to an address, a wire format and a key's variable.

use reqwest::Url;
use rig_core::{
    DynModel,
    completion::LaterSystem,
    operation::Completion,
    providers::{
        anthropic::wire::AnthropicConfig,
        gemini::GeminiConfig,
        ollama::OllamaConfig,
        openai::wire::{self, Auth, Dialect, OpenAIConfig, Route},
    },
};

use super::transport::Transport;
use crate::ModelError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Responses,
    ChatCompletions,
    Anthropic,
    Gemini,
    Ollama,
}

/// Providers that `rig-core` has no Chat Completions dialect for: name, format, address and key.
#[rustfmt::skip]
const PROVIDERS: &[(&str, Api, &str, &str)] = {
    use Api::*;
    &[
        ("anthropic", Anthropic, "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
        ("gemini", Gemini, "https://generativelanguage.googleapis.com/v1beta", "GEMINI_API_KEY"),
        ("ollama", Ollama, "http://localhost:11434", ""),
        ("ollamacloud", Ollama, "https://ollama.com", "OLLAMA_API_KEY"),
        ("minimax", Anthropic, "https://api.minimax.io/anthropic", "MINIMAX_API_KEY"),
        ("vllm", ChatCompletions, "http://localhost:8000/v1", ""),
        ("omlx", ChatCompletions, "http://127.0.0.1:8000/v1", "OMLX_API_KEY"),
        ("aihubmix", ChatCompletions, "https://aihubmix.com/v1", "AIHUBMIX_API_KEY"),
        ("aliyun", ChatCompletions, "https://dashscope.aliyuncs.com/compatible-mode/v1", "ALIYUN_API_KEY"),
        ("apiroute", ChatCompletions, "https://global.api-route.com/v1", "API_ROUTE_API_KEY"),
        ("atlascloud", ChatCompletions, "https://api.atlascloud.ai/v1", "ATLASCLOUD_API_KEY"),
        ("baidu", ChatCompletions, "https://qianfan.baidubce.com/v2", "BAIDU_API_KEY"),
        ("bigmodel", ChatCompletions, "https://open.bigmodel.cn/api/paas/v4", "BIGMODEL_API_KEY"),
        ("cloudgpu", ChatCompletions, "https://cloudgpu.app/v1", "CLOUDGPU_API_KEY"),
        ("fireworks", ChatCompletions, "https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY"),
        ("githubcopilot", ChatCompletions, "https://models.github.ai/inference", "GITHUB_TOKEN"),
        ("heabsy", ChatCompletions, "https://api.heabsy.com/v1", "HEABSY_API_KEY"),
        ("kimi", ChatCompletions, "https://api.moonshot.ai/v1", "KIMI_API_KEY"),
        ("mimo", ChatCompletions, "https://api.xiaomimimo.com/v1", "MIMO_API_KEY"),
        ("moonshot", ChatCompletions, "https://api.moonshot.cn/v1", "MOONSHOT_API_KEY"),
        ("nebius", ChatCompletions, "https://api.studio.nebius.ai/v1", "NEBIUS_API_KEY"),
        ("opencodego", ChatCompletions, "https://opencode.ai/zen/go/v1", "OPENCODE_GO_API_KEY"),
        ("qwencloud", ChatCompletions, "https://dashscope-intl.aliyuncs.com/compatible-mode/v1", "QWEN_CLOUD_API_KEY"),
        ("requesty", ChatCompletions, "https://router.requesty.ai/v1", "REQUESTY_API_KEY"),
        ("runcrate", ChatCompletions, "https://api.runcrate.ai/v1", "RUNCRATE_API_KEY"),
    ]
};

/// Other spellings of a key's variable.
const ALSO_READ: [(&str, &str); 3] = [
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ("OPENROUTER_API_KEY", "OPEN_ROUTER_API_KEY"),
    ("AWS_BEARER_TOKEN_BEDROCK", "BEDROCK_API_KEY"),
];

/// Anthropic's format needs a limit, and only listed models have a known one.
const UNLISTED_MAX_TOKENS: u64 = 16_384;

#[derive(Clone)]
pub struct Endpoint {
    /// As it was typed, in lower case.
    pub provider: String,
    pub model: String,
    pub api: Api,
    /// With no slash at its end.
    pub url: String,
    /// Its name and usual key, and how it differs from OpenAI if it has one of OpenAI's formats.
    pub dialect: Dialect,
    /// Whether the user gave the address.
    pub is_custom: bool,
}

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| !value.trim().is_empty())
}

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect()
}

impl Endpoint {
    pub fn named(name: &str) -> Result<Self, ModelError> {
        const USUAL: &str = "openai, anthropic, gemini or ollama";
        let parts = name.split_once(':').map(|(provider, model)| (provider.trim(), model.trim()));
        let Some((provider, model)) = parts.filter(|(_, model)| !model.is_empty()) else {
            return Err(ModelError(format!(
                "`{name}` isn't `provider:model`: put {USUAL} and a colon before the name"
            )));
        };
        let provider = provider.to_lowercase();
        let (api, dialect) = find(&letters(&provider), model).ok_or_else(|| {
            ModelError(format!(
                "there is no provider `{provider}`: use one such as {USUAL}, or `openai:` with a `base_url`"
            ))
        })?;
        let region = ["AWS_REGION", "AWS_DEFAULT_REGION"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok());
        let url = dialect.base_url.replace("{region}", region.as_deref().unwrap_or("us-east-1"));
        Ok(Self { provider, model: model.into(), api, url, dialect, is_custom: false })
    }

    /// The same model at another address.
    pub fn at(&self, url: Url) -> Self {
        let mut moved = self.clone();
        (moved.url, moved.is_custom) = (url.as_str().trim_end_matches('/').into(), true);
        if self.api == Api::Gemini && url.path() == "/" {
            moved.url += "/v1beta";
        }
        if self.api == Api::Responses && !letters(&self.provider).starts_with("openairesp") {
            moved.api = Api::ChatCompletions;
            let is_there = |known: &&Dialect| {
                Url::parse(known.base_url).is_ok_and(|known| {
                    known.domain() != Some("localhost") && known.host() == url.host()
                })
            };
            moved.dialect = *wire::all().find(is_there).unwrap_or(&self.dialect);
        }
        let quirks = &mut moved.dialect.quirks;
        (quirks.completion_path, quirks.responses.path) = ("/chat/completions", "/responses");
        // Many models' templates take one system message only.
        quirks.later_system = LaterSystem::UserText;
        quirks.auth = Auth::OptionalBearer;
        if moved.dialect.name == wire::OPENAI.name && self.model.starts_with("deepseek-") {
            quirks.reasoning_field = wire::DEEPSEEK.quirks.reasoning_field;
        }
        moved
    }

    pub fn key_variable(&self) -> Option<&'static str> {
        let usual =
            Some(self.dialect.api_key_env).filter(|name| !name.is_empty() && !self.is_custom)?;
        let other = ALSO_READ.iter().find(|(name, other)| *name == usual && is_set(other));
        Some(other.filter(|_| !is_set(usual)).map_or(usual, |(_, other)| other))
    }

    /// A server on this machine may go without one.
    pub fn needs_key(&self) -> bool {
        !self.is_custom && self.url.starts_with("https:")
    }

    pub fn is_gemini_by_chat_completions(&self) -> bool {
        self.api == Api::ChatCompletions
            && self.model.trim_start_matches("models/").starts_with("gemini-")
    }

    /// False where it is known not to. An unknown server is tried.
    pub fn may_read_pdfs(&self) -> bool {
        !["groq", "llamacpp", "ollama", "ollamacloud", "vllm"].contains(&self.dialect.name)
            && !self.is_gemini_by_chat_completions()
    }

    /// The provider's name in `rig-core`'s catalog of models.
    pub fn vendor(&self) -> &'static str {
        match self.api {
            Api::Anthropic => "anthropic",
            Api::Gemini => "gcp.gemini",
            _ => self.dialect.name,
        }
    }

    pub fn connect(&self, key: &str, http: Transport) -> DynModel<Completion> {
        let (url, name) = (self.url.as_str(), self.model.as_str());
        match self.api {
            Api::Responses | Api::ChatCompletions => {
                let route = if self.api == Api::Responses { Route::Responses } else { Route::Chat };
                let config = OpenAIConfig::with_key(&self.dialect, key).with_base_url(url);
                config.with_route(route).connect(http).completion(name).erase()
            }
            Api::Anthropic => {
                let mut model =
                    AnthropicConfig::new(key).with_base_url(url).connect(http).completion(name);
                model.wire = model.wire.with_prompt_caching();
                model.wire.default_max_tokens.get_or_insert(UNLISTED_MAX_TOKENS);
                model.erase()
            }
            Api::Gemini => {
                let config = GeminiConfig::new("").with_base_url(url);
                config.connect(http.for_gemini(url, key)).completion(name).erase()
            }
            Api::Ollama => {
                let config = OllamaConfig::new().with_base_url(url).with_api_key(key);
                config.connect(http).native_completion(name).erase()
            }
        }
    }
}

fn find(provider: &str, model: &str) -> Option<(Api, Dialect)> {
    let bedrock = |url| Dialect::gateway("aws.bedrock", url, "AWS_BEARER_TOKEN_BEDROCK");
    let provider = match provider {
        "bedrock" | "bedrockapi" | "awsbedrock" | "amazonbedrock" | "bedrockconverse" => {
            return Some(match model.contains("anthropic.") {
                true => (
                    Api::Anthropic,
                    bedrock("https://bedrock-runtime.{region}.amazonaws.com/anthropic"),
                ),
                false => (
                    Api::ChatCompletions,
                    bedrock("https://bedrock-runtime.{region}.amazonaws.com/openai/v1"),
                ),
            });
        }
        "openaichat" => return Some((Api::ChatCompletions, wire::OPENAI)),
        "openairesp" | "openairesponses" => "openai",
        "google" | "googlegenai" | "googlegla" | "geminiix" => "gemini",
        "claude" => "anthropic",
        "mistralai" => "mistral",
        "togetherai" => "together",
        "grok" => "xai",
        other => other,
    };
    if let Some((name, api, url, key)) = PROVIDERS.iter().find(|(name, ..)| *name == provider) {
        let mut dialect = Dialect::gateway(name, url, key);
        (dialect.quirks.auth, dialect.quirks.later_system) =
            (Auth::OptionalBearer, LaterSystem::UserText);
        return Some((*api, dialect));
    }
    // These need a sign-in or a deployment's address, and not just a key.
    let takes_a_key =
        |dialect: &&Dialect| !["azure.openai", "chatgpt", "copilot"].contains(&dialect.name);
    let dialect =
        wire::all().filter(takes_a_key).find(|dialect| letters(dialect.name) == provider)?;
    let is_responses = dialect.quirks.completion_route == Route::Responses;
    Some((if is_responses { Api::Responses } else { Api::ChatCompletions }, *dialect))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn openai_gets_responses_and_any_other_address_chat_completions() {
        let endpoint = Endpoint::named("openai:gpt-5.6").unwrap();
        assert_eq!(
            (endpoint.api, endpoint.url.as_str()),
            (Api::Responses, "https://api.openai.com/v1")
        );
        for (url, dialect) in
            [("http://localhost:8080/v1", "openai"), ("https://api.groq.com/openai/v1/", "groq")]
        {
            let moved = endpoint.at(url.parse().unwrap());
            assert_eq!(
                (moved.api, moved.dialect.name, moved.key_variable()),
                (Api::ChatCompletions, dialect, None)
            );
        }
    }
}
