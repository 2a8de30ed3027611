//! Tokens for the IAM access control of Amazon MSK. Each is a presigned URL that is never requested.

use std::error::Error;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_config::Region;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{
    SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use rdkafka::client::OAuthToken;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use url::Url;

const LIFETIME: Duration = Duration::from_secs(900);
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(10);
const USER_AGENT: &str = concat!("memwal/", env!("CARGO_PKG_VERSION"));

pub(crate) struct MskSigner {
    region: String,
    provider: OnceCell<DefaultCredentialsChain>,
}

impl MskSigner {
    pub(crate) fn new(region: String) -> Result<Self, String> {
        let is_legal = |next: char| next.is_ascii_alphanumeric() || next == '-';
        if region.is_empty() || !region.chars().all(is_legal) {
            return Err("`msk_region` must be a region such as \"eu-west-1\"".into());
        }
        let provider = OnceCell::new();
        Ok(Self { region, provider })
    }

    /// Blocks, on one of the runtime's blocking threads.
    pub(crate) fn token(&self) -> Result<OAuthToken, Box<dyn Error>> {
        let credentials = Handle::try_current()?.block_on(async {
            let chain = DefaultCredentialsChain::builder().region(Region::new(self.region.clone()));
            let provider = self.provider.get_or_init(|| chain.build()).await;
            tokio::time::timeout(CREDENTIALS_TIMEOUT, provider.provide_credentials()).await
        });
        let credentials = credentials.map_err(|_| "AWS credentials: timed out")?;
        let credentials = credentials
            .map_err(|error| format!("AWS credentials: {}", memwal_storage::root_cause(&error)))?;
        let now = SystemTime::now();
        let expiry = credentials
            .expiry()
            .into_iter()
            .fold(now + LIFETIME, SystemTime::min);
        Ok(OAuthToken {
            token: BASE64_URL_SAFE_NO_PAD.encode(self.presign(credentials, now)?.as_str()),
            principal_name: "memwal".into(),
            lifetime_ms: expiry.duration_since(UNIX_EPOCH)?.as_millis().try_into()?,
        })
    }

    fn presign(&self, credentials: Credentials, now: SystemTime) -> Result<Url, Box<dyn Error>> {
        let endpoint = format!("https://kafka.{}.amazonaws.com/", self.region);
        let mut url = Url::parse_with_params(&endpoint, [("Action", "kafka-cluster:Connect")])?;
        let mut settings = SigningSettings::default();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(LIFETIME);
        let identity = credentials.into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name("kafka-cluster")
            .time(now)
            .settings(settings)
            .build()?;
        let request = SignableRequest::new(
            "GET",
            url.as_str(),
            std::iter::empty(),
            SignableBody::Bytes(&[]),
        )?;
        let (signature, _) = sign(request, &parameters.into())?.into_parts();
        url.query_pairs_mut()
            .extend_pairs(signature.params())
            .append_pair("User-Agent", USER_AGENT);
        Ok(url)
    }
}
