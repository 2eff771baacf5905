//! The page's files. They hold no data, so they need no key.

use axum::{Router, http::header, routing::get};

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, type and text of a file under `page`.
macro_rules! page_file {
    ($kind:expr, $name:literal) => {
        (concat!("/page/", $name), $kind, include_str!(concat!("../page/", $name)))
    };
}

const FILES: &[(&str, &str, &str)] = &[
    ("/", HTML, include_str!("../page/index.html")),
    page_file!(CSS, "style.css"),
    page_file!("image/svg+xml", "icon.svg"),
    page_file!(SCRIPT, "main.js"),
    page_file!(SCRIPT, "state/actions.js"),
    page_file!(SCRIPT, "state/api.js"),
    page_file!(SCRIPT, "state/clock.js"),
    page_file!(SCRIPT, "state/feed.js"),
    page_file!(SCRIPT, "state/json.js"),
    page_file!(SCRIPT, "state/place.js"),
    page_file!(SCRIPT, "state/questions.js"),
    page_file!(SCRIPT, "state/rows.js"),
    page_file!(SCRIPT, "state/saved.js"),
    page_file!(SCRIPT, "state/signal.js"),
    page_file!(SCRIPT, "state/sync.js"),
    page_file!(SCRIPT, "state/tasks.js"),
    page_file!(SCRIPT, "state/thread.js"),
    page_file!(SCRIPT, "view/composer.js"),
    page_file!(SCRIPT, "view/content.js"),
    page_file!(SCRIPT, "view/detail.js"),
    page_file!(SCRIPT, "view/dialogs.js"),
    page_file!(SCRIPT, "view/divider.js"),
    page_file!(SCRIPT, "view/dom.js"),
    page_file!(SCRIPT, "view/format.js"),
    page_file!(SCRIPT, "view/list.js"),
    page_file!(SCRIPT, "view/markdown.js"),
    page_file!(SCRIPT, "view/overview.js"),
    page_file!(SCRIPT, "view/question.js"),
    page_file!(SCRIPT, "view/result.js"),
    page_file!(SCRIPT, "view/transcript.js"),
    page_file!(SCRIPT, "vendor/marked.esm.js"),
    page_file!("text/plain; charset=utf-8", "vendor/marked.LICENSE"),
];

/// Nothing loads from elsewhere, no text can become markup, and no other page can frame a button.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
