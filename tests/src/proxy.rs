use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

/// Stands between a client and one of the private servers, and can go silent or cut them apart.
pub struct Proxy {
    /// The server's URL, with the proxy's port.
    pub url: String,
    silence: watch::Sender<()>,
    cut: watch::Sender<()>,
    is_refusing: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Listens on a free loopback port.
    pub async fn to(url: &str) -> Self {
        let server =
            url.rsplit('@').next().and_then(|end| end.split('/').next()).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = url.replace(&server, &listener.local_addr().unwrap().to_string());
        let (silence, cut) = (watch::Sender::new(()), watch::Sender::new(()));
        let is_refusing = Arc::<AtomicBool>::default();
        let signals = (silence.clone(), cut.clone(), is_refusing.clone());
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                if signals.2.load(Relaxed) {
                    continue;
                }
                let mut server = TcpStream::connect(&server).await.unwrap();
                let (mut silenced, mut cut) = (signals.0.subscribe(), signals.1.subscribe());
                connections.spawn(async move {
                    tokio::select! {
                        _ = copy_bidirectional(&mut client, &mut server) => {}
                        _ = silenced.changed() => std::future::pending().await,
                        _ = cut.changed() => {}
                    }
                });
            }
        };
        Self { url, silence, cut, is_refusing, _task: AbortOnDropHandle::new(tokio::spawn(accept)) }
    }

    /// The open connections close. New ones work.
    pub fn cut(&self) {
        self.cut.send_replace(());
    }

    /// The open connections close, and so do new ones.
    pub fn refuse(&self) {
        self.is_refusing.store(true, Relaxed);
        self.cut();
    }

    /// The open connections pass nothing more, and never close. New ones work.
    pub fn go_silent(&self) {
        self.silence.send_replace(());
    }
}
