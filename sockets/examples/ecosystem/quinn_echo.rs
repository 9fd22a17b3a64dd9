//! An echo over QUIC, on quinn:
//!
//! ```text
//! quinn_echo serve ADDRESS CERTIFICATE.pem KEY.pem
//! quinn_echo send ADDRESS NAME CERTIFICATE.pem TEXT
//! ```
//!
//! It needs the library's feature `quinn`, and quinn's `runtime-tokio` and `rustls-ring`.

mod support;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use quinn::{ClientConfig, Endpoint, EndpointConfig, Incoming, ServerConfig, TokioRuntime};
use usnet_sockets::tokio::UdpSocket;

use support::Outcome;

fn main() -> ExitCode {
    support::run(async |arguments| match arguments {
        ["serve", address, certificate, key] => serve(address, certificate, key).await,
        ["send", address, name, certificate, text] => {
            send(address.parse()?, name, certificate, text).await
        }
        _ => Err("usage: quinn_echo serve ADDRESS CERTIFICATE KEY, \
                  or quinn_echo send ADDRESS NAME CERTIFICATE TEXT"
            .into()),
    })
}

/// Takes the place of `Endpoint::server` and `Endpoint::client`, which open kernel sockets.
async fn endpoint(address: &str, server: Option<ServerConfig>) -> std::io::Result<Endpoint> {
    let socket = UdpSocket::bind(address).await?.into_quinn()?;
    let runtime = Arc::new(TokioRuntime);
    Endpoint::new_with_abstract_socket(EndpointConfig::default(), server, socket, runtime)
}

async fn serve(address: &str, certificate: &str, key: &str) -> Outcome {
    let chain = CertificateDer::pem_file_iter(certificate)?.collect::<Result<_, _>>()?;
    let config = ServerConfig::with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
    let endpoint = endpoint(address, Some(config)).await?;
    println!("listening on {}", endpoint.local_addr()?);
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(echo(incoming));
    }
    Ok(())
}

/// Echoes each stream of one connection in turn.
async fn echo(incoming: Incoming) -> Outcome {
    let connection = incoming.await?;
    while let Ok((mut output, mut input)) = connection.accept_bi().await {
        tokio::io::copy(&mut input, &mut output).await?;
        output.finish()?;
    }
    println!("the path's MTU was {}", connection.stats().path.current_mtu);
    Ok(())
}

async fn send(server: SocketAddr, name: &str, certificate: &str, text: &str) -> Outcome {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(certificate)?)?;
    let config = ClientConfig::with_root_certificates(Arc::new(roots))?;
    let endpoint = endpoint("[::]:0", None).await?;
    let connection = endpoint.connect_with(config, server, name)?.await?;

    let (mut output, mut input) = connection.open_bi().await?;
    output.write_all(text.as_bytes()).await?;
    output.finish()?;
    println!(
        "{}",
        String::from_utf8(input.read_to_end(text.len()).await?)?
    );
    connection.close(0u8.into(), b"");
    endpoint.wait_idle().await;
    Ok(())
}
