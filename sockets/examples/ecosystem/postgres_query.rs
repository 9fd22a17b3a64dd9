//! Prints what PostgreSQL answers to tokio-postgres: `postgres_query HOST:PORT USER QUERY`.
//!
//! It needs the library's feature `tokio`. The password, if any, is in `PGPASSWORD`.

mod support;

use std::process::ExitCode;

use tokio_postgres::{Config, NoTls, SimpleQueryMessage};
use usnet_sockets::tokio::TcpStream;

use support::Outcome;

fn main() -> ExitCode {
    support::run(async |arguments| match arguments {
        [server, user, text] => query(server, user, text).await,
        _ => Err("usage: postgres_query HOST:PORT USER QUERY".into()),
    })
}

async fn query(server: &str, user: &str, text: &str) -> Outcome {
    let mut config = Config::new();
    config.user(user);
    config.password(std::env::var("PGPASSWORD").unwrap_or_default());

    // `Config::connect` would open a kernel socket.
    let stream = TcpStream::connect(server).await?;
    stream.set_nodelay(true)?;
    let (client, connection) = config.connect_raw(stream, NoTls).await?;
    let connection = tokio::spawn(connection);

    for message in client.simple_query(text).await? {
        if let SimpleQueryMessage::Row(row) = message {
            let values = (0..row.len()).map(|column| row.get(column).unwrap_or("NULL"));
            println!("{}", values.collect::<Vec<_>>().join("\t"));
        }
    }
    drop(client);
    Ok(connection.await??)
}
