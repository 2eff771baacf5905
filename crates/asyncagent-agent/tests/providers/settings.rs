//! Names and settings reach the provider as they were given.

use asyncagent_agent::ReasoningEffort;
use parking_lot::Mutex;

use crate::{mock::*, *};

async fn request(kind: Kind, name: &str, set: impl FnOnce(Provider) -> Provider) -> Seen {
    let (mock, _) = agreeable(kind, Rules::default()).await;
    ask(&set(provider(name, &mock.base_url())), &[Message::human("Hi")]).await.unwrap();
    mock.seen().pop().unwrap()
}

#[tokio::test]
async fn a_models_name_goes_as_typed() {
    for model in ["qwen3-max", "mistral-medium", "gpt-5.1-codex-max", "a/b:c-high"] {
        assert_eq!(request(Kind::Vllm, &format!("openai:{model}"), |it| it).await.model, model);
    }
    assert_eq!(
        request(Kind::ChatCompletions, "openai:gpt-5", |it| it).await.path,
        "/v1/chat/completions"
    );
    for (provider, variable) in [
        ("OpenRouter", "OPENROUTER_API_KEY"),
        ("open_router", "OPENROUTER_API_KEY"),
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK"),
        ("google_genai", "GEMINI_API_KEY"),
        ("openai_resp", "OPENAI_API_KEY"),
        ("fireworks", "FIREWORKS_API_KEY"),
    ] {
        assert_eq!(Provider::new(&format!("{provider}:m")).unwrap().key_variable(), Some(variable));
    }
    assert_eq!(Provider::new("llama.cpp:m").unwrap().key_variable(), None);
}

#[tokio::test]
async fn each_provider_gets_the_settings_in_its_own_words() {
    for (kind, name, places) in [
        (Kind::Vllm, "openai:m", ["/temperature", "/max_tokens", "/reasoning_effort", "/seed"]),
        (
            Kind::Responses,
            "openai_resp:m",
            ["/temperature", "/max_output_tokens", "/reasoning/effort", ""],
        ),
        (
            Kind::Anthropic,
            "anthropic:claude-sonnet-4-6",
            ["", "/max_tokens", "/output_config/effort", ""],
        ),
        (
            Kind::OpenRouter,
            "openrouter:a/b",
            ["/temperature", "/max_tokens", "/reasoning/effort", "/seed"],
        ),
        (
            Kind::Ollama,
            "ollama:m",
            ["/options/temperature", "/options/num_predict", "/think", "/options/seed"],
        ),
        (
            Kind::Gemini,
            "gemini:gemini-3-pro-preview",
            [
                "/generationConfig/temperature",
                "/generationConfig/maxOutputTokens",
                "/generationConfig/thinkingConfig/thinkingLevel",
                "",
            ],
        ),
    ] {
        let set = |mut model: Provider| {
            if !places[0].is_empty() {
                model = model.with_temperature(0.5);
            }
            if !places[3].is_empty() {
                model = model.with_extra_body(json!({"seed": 7}).as_object().unwrap().clone());
            }
            model
                .with_max_tokens(5_000)
                .with_reasoning_effort(ReasoningEffort::High)
                .with_header("X-Team", "blue")
                .unwrap()
        };
        let seen = request(kind, name, set).await;
        for (place, value) in places
            .iter()
            .zip(["0.5", "5000", "\"high\"", "7"])
            .filter(|(place, _)| !place.is_empty())
        {
            let sent = seen.body.pointer(place).map(|value| value.to_string().to_lowercase());
            assert_eq!(sent.as_deref(), Some(value), "{kind:?} {place}: {}", seen.body);
        }
        assert_eq!(seen.headers["x-team"], "blue");
        assert!(
            seen.headers.values().any(|value| value.to_str().unwrap().ends_with("SECRET")),
            "{kind:?}"
        );
    }
}

#[tokio::test]
async fn responses_are_not_stored_and_no_summary_is_asked_for() {
    let body = request(Kind::Responses, name(Kind::Responses), |it| {
        it.with_reasoning_effort(ReasoningEffort::Low)
    })
    .await
    .body;
    assert_eq!((&body["store"], &body["reasoning"]), (&json!(false), &json!({"effort": "low"})));
}

#[tokio::test]
async fn text_is_streamed_under_the_id_of_its_reply() {
    for kind in Kind::ALL {
        let mock = Mock::start(kind, Rules::default(), |_| says("Several words, in pieces.")).await;
        let pieces = Mutex::new(Vec::new());
        let on_text = |id: &str, text: &str| pieces.lock().push((id.to_owned(), text.to_owned()));
        let messages = [Message::human("Hi")];
        let request = ModelRequest::new("", &messages, &[]).streaming_to(&on_text);
        let reply = provider(name(kind), &mock.base_url()).reply(request).await.unwrap();
        let (ids, texts): (Vec<_>, String) = pieces.into_inner().into_iter().unzip();
        assert!(ids.len() > 1 && ids.iter().all(|id| Some(id) == reply.id.as_ref()), "{kind:?}");
        assert_eq!(
            (texts.as_str(), &*reply.text()),
            ("Several words, in pieces.", "Several words, in pieces.")
        );
        assert!(reply.usage().unwrap().output_tokens > 0, "{kind:?}");
    }
}
