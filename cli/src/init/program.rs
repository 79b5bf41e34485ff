//! The lines for each program: its recipe, with the chosen groups.

use std::path::Path;

use super::policy::Choice;

/// The group that the recipes name, and its code point.
pub(super) const RECIPE_GROUP: &str = "qkd_x25519mlkem768";
const RECIPE_CODE_POINT: &str = "0xfed0";
/// What comes before a list of groups in a recipe.
const KEYWORDS: [&str; 4] = ["ssl_ecdh_curve", "Groups", "-groups", "curves"];

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Program {
    /// A reverse proxy before a plain HTTP origin
    #[default]
    Nginx,
    /// An nginx that carries plain HTTP to another site
    NginxClient,
    /// A reverse proxy that waits for keys without blocking
    Haproxy,
    /// One request
    Curl,
    /// A client with the ssl module
    Python,
    /// OpenSSL's test server
    #[value(name = "s_server", alias = "s-server")]
    SServer,
    /// OpenSSL's test client
    #[value(name = "s_client", alias = "s-client")]
    SClient,
}

impl Program {
    pub(super) fn lines(self, choice: &Choice, cnf: &Path) -> String {
        let (name, code_point) = (choice.group.name, choice.group.code_point);
        let (recipe, command) = self.recipe();
        let mut recipe = recipe
            .replace(RECIPE_GROUP, name)
            .replace(RECIPE_CODE_POINT, &format!("{code_point:#06x}"));
        for keyword in KEYWORDS {
            recipe = recipe.replace(
                &format!("{keyword} {name}"),
                &format!("{keyword} {}", choice.groups()),
            );
        }
        let variable = format!("OPENSSL_CONF={}", shell_word(cnf));
        match command {
            None => recipe.replacen('\n', &format!("\nexport {variable}\n"), 1),
            Some(command) => format!(
                "# Adjust the addresses and certificates, then run:\n#   {variable} {command}\n{recipe}"
            ),
        }
    }

    /// The file, and the command that runs it unless it is a shell script.
    fn recipe(self) -> (&'static str, Option<&'static str>) {
        const NGINX: Option<&str> = Some(r#"nginx -p "$PWD" -c nginx.conf -e error.log"#);
        match self {
            Self::Nginx => (include_str!("../../../recipes/nginx.conf"), NGINX),
            Self::NginxClient => (include_str!("../../../recipes/nginx-client.conf"), NGINX),
            Self::Haproxy => (
                include_str!("../../../recipes/haproxy.cfg"),
                Some("haproxy -f haproxy.cfg"),
            ),
            Self::Python => (
                include_str!("../../../recipes/client.py"),
                Some("python3 client.py"),
            ),
            Self::Curl => (include_str!("../../../recipes/curl.sh"), None),
            Self::SServer => (include_str!("../../../recipes/s_server.sh"), None),
            Self::SClient => (include_str!("../../../recipes/s_client.sh"), None),
        }
    }
}

/// A path, quoted if a shell would need that.
pub(super) fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    match text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c))
    {
        true => text.into_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
