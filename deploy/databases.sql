-- Run once by psql, when PostgreSQL first starts. Neither role is a superuser or can enter the other's databases.
\getenv payonce_password PAYONCE_DB_PASSWORD
\getenv temporal_password TEMPORAL_DB_PASSWORD
CREATE ROLE payonce_app LOGIN PASSWORD :'payonce_password';
CREATE ROLE temporal LOGIN PASSWORD :'temporal_password';
CREATE DATABASE payonce OWNER payonce_app;
CREATE DATABASE temporal OWNER temporal;
CREATE DATABASE temporal_visibility OWNER temporal;
REVOKE ALL ON DATABASE payonce, temporal, temporal_visibility FROM PUBLIC;
