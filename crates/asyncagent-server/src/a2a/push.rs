//! A task's push notification, which is its run's webhook.

use asyncagent_asgi_local::{Webhook, a2a::Push};
use asyncagent_core::a2a::{
    Method, Version,
    wire::{A2AError, TaskPushNotificationConfig},
};
use axum::http::HeaderValue;
use serde_json::{Value, json};

use super::{Call, Failure, read};
use crate::run_body::webhook;

/// The id of one that was given none.
const USUAL_ID: &str = "default";

impl Call {
    pub(super) fn webhook(
        &self,
        mut config: TaskPushNotificationConfig,
    ) -> Result<(Webhook, Push), Failure> {
        let credentials =
            config.authentication.iter().flat_map(|it| [Some(&it.scheme), it.credentials.as_ref()]);
        let fits = |text: &String| text.len() <= 8_192 && HeaderValue::from_str(text).is_ok();
        if !credentials.chain([config.token.as_ref(), config.id.as_ref()]).flatten().all(fits) {
            return Err(
                A2AError::invalid_params("a token or credentials must fit in a header").into()
            );
        }
        config.id = config.id.filter(|id| !id.is_empty()).or(Some(USUAL_ID.into()));
        Ok((webhook(&self.app, config.url.clone())?, Push { config, version: self.version }))
    }

    pub(super) async fn push(&self, method: Method, mut params: Value) -> Result<Value, Failure> {
        let is_older = self.version == Version::Older;
        let text = |key: &str| params[key].as_str().filter(|it| !it.is_empty()).map(str::to_owned);
        let (task_id, config_id) = match is_older {
            true => (text("taskId").or(text("id")), text("pushNotificationConfigId")),
            false => (text("taskId"), text("id")),
        };
        let task_id = task_id.ok_or_else(|| A2AError::invalid_params("it needs a task's id"))?;
        let (_, run) = self.find(&task_id).await?;
        let known = Push::of(&run);
        let show = |push: &Push| {
            let config = self.version.write(&TaskPushNotificationConfig {
                task_id: task_id.clone(),
                ..push.config.clone()
            });
            if is_older {
                json!({"taskId": task_id, "pushNotificationConfig": config})
            } else {
                config
            }
        };
        let named =
            known.as_ref().filter(|known| config_id.is_none() || known.config.id == config_id);
        Ok(match method {
            Method::SetPush => {
                let given =
                    params.get_mut("pushNotificationConfig").map(Value::take).unwrap_or(params);
                let (webhook, push) = self.webhook(read(given)?)?;
                if known.is_some_and(|known| known.config.id != push.config.id) {
                    let why = "a task has one push notification: delete the other, or use its id";
                    return Err(A2AError::unsupported_operation(why).into());
                }
                self.app.server.a2a_push(&run, Some((webhook, &push))).await?;
                show(&push)
            }
            Method::GetPush => show(named.ok_or_else(|| {
                A2AError::task_not_found(&format!("{task_id} with that push notification"))
            })?),
            Method::ListPush if is_older => known.iter().map(show).collect(),
            Method::ListPush => json!({"configs": Value::from_iter(known.iter().map(show))}),
            _ => {
                if named.is_some() {
                    self.app.server.a2a_push(&run, None).await?;
                }
                if is_older { Value::Null } else { json!({}) }
            }
        })
    }
}
